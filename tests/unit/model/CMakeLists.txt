add_library(model_test_support STATIC reference_backend.c rig.c synthetic.c synthetic_shapes.c)
target_include_directories(model_test_support INTERFACE .)
target_link_libraries(model_test_support PUBLIC hearth_model test_support)

hearth_unit_tests(model_test_support)

add_executable(step_bench step_bench.c)
target_link_libraries(step_bench PRIVATE model_test_support)

add_executable(write_synthetic write_synthetic.c)
target_link_libraries(write_synthetic PRIVATE model_test_support)

add_executable(stream_bench stream_bench.c)
target_link_libraries(stream_bench PRIVATE model_test_support)
