hearth_library(chat hearth_engine hearth_text hearth_image dependency::sodium dependency::xxhash)
