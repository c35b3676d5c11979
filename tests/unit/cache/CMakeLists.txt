add_library(cache_test_support STATIC fake_backend.c memory_disk.c memory_vfs.c process.c simulation.c)
target_link_libraries(cache_test_support PUBLIC hearth_cache test_support)

hearth_unit_tests(cache_test_support)

add_executable(cache_bench cache_bench.c)
target_link_libraries(cache_bench PRIVATE cache_test_support)
