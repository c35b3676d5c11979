if(NOT TARGET hearth_backend_cuda)
    return()
endif()

add_library(kernel_rig STATIC kernel_rig.c)
target_link_libraries(kernel_rig PUBLIC hearth_backend_cuda test_support)

hearth_unit_tests(kernel_rig model_test_support)

add_executable(attention_bench attention_bench.c)
target_link_libraries(attention_bench PRIVATE kernel_rig)
