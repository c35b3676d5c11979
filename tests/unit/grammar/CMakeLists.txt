hearth_unit_tests(hearth_text)
hearth_fuzzers(hearth_text)

add_executable(mask_bench mask_bench.c)
target_link_libraries(mask_bench PRIVATE hearth_text)
