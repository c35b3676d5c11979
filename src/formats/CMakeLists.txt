hearth_library(formats hearth_base dependency::pcre2)

# Every weight passes through these loops while a model loads.
set_source_files_properties(gguf_blocks.c quantize.c weight_type.c tensor.c schemes/storage.c
    PROPERTIES COMPILE_OPTIONS -O3)
