hearth_library(cache hearth_backend hearth_formats dependency::sodium)
