hearth_fuzzers(hearth_image)

add_executable(image_bench image_bench.c)
target_link_libraries(image_bench PRIVATE hearth_image)
