hearth_find_dependency(sqlite sqlite3.h libsqlite3-dev sqlite3)
hearth_find_dependency(xxhash xxhash.h libxxhash-dev xxhash)
hearth_library(cache hearth_backend hearth_formats dependency::sodium dependency::sqlite dependency::xxhash ${CMAKE_DL_LIBS} m)
