hearth_library(formats hearth_base)

# Every weight passes through these loops while a model loads.
set_source_files_properties(gguf_blocks.c quantize.c weight_type.c tensor.c PROPERTIES COMPILE_OPTIONS -O3)

# libcurl is loaded when it is first needed, so only its header is used here.
find_path(curl_INCLUDE curl/curl.h)
if(NOT curl_INCLUDE)
    message(FATAL_ERROR "curl/curl.h was not found. On Debian and Ubuntu it is in libcurl4-openssl-dev.")
endif()
file(GLOB hub_sources CONFIGURE_DEPENDS hub/*.c)
target_sources(hearth_formats PRIVATE ${hub_sources})
target_include_directories(hearth_formats SYSTEM PRIVATE ${curl_INCLUDE})
target_link_libraries(hearth_formats PRIVATE dependency::md dependency::sodium ${CMAKE_DL_LIBS})
