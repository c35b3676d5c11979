add_library(cpu_exercise STATIC exercise.c)
target_link_libraries(cpu_exercise PUBLIC hearth_backend_cpu test_support)

hearth_unit_tests(cpu_exercise)

add_executable(cpu_digests digests.c)
target_link_libraries(cpu_digests PRIVATE cpu_exercise)
