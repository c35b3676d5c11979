if(NOT TARGET hearth_backend_vulkan)
    return()
endif()

hearth_unit_tests(model_test_support)
add_test(NAME vulkan_forward COMMAND test_forward tiny WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
add_test(NAME vulkan_encoder_ops COMMAND test_encoder_ops)
add_test(NAME vulkan_image_ops COMMAND test_image_ops)
set(on_vulkan vulkan_forward vulkan_encoder_ops vulkan_image_ops)
set_tests_properties(${on_vulkan} PROPERTIES ENVIRONMENT HEARTH_TEST_DEVICE=vulkan:0 TIMEOUT 600)
set_tests_properties(test_vulkan_backend ${on_vulkan} PROPERTIES LABELS vulkan)

add_executable(compile_pipelines compile_pipelines.c)
target_link_libraries(compile_pipelines PRIVATE hearth_backend_vulkan)
