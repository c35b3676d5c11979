hearth_library(chat hearth_engine hearth_text dependency::sodium)
