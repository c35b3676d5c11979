hearth_library(base dependency::yyjson dependency::uv Threads::Threads ${CMAKE_DL_LIBS} m)

# Every byte of a request's images passes through a loop here, which the compiler is to vectorize.
set_source_files_properties(json/json.c PROPERTIES COMPILE_OPTIONS -O3)
