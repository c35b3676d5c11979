hearth_library(text hearth_formats dependency::pcre2 dependency::utf8proc)
file(GLOB parts CONFIGURE_DEPENDS */*.c)
target_sources(hearth_text PRIVATE ${parts})
