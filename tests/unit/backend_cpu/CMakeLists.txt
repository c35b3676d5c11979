add_library(cpu_exercise STATIC exercise.c)
target_link_libraries(cpu_exercise PUBLIC hearth_backend_cpu test_support)

hearth_unit_tests(cpu_exercise)

add_executable(cpu_digests digests.c)
target_link_libraries(cpu_digests PRIVATE cpu_exercise)

foreach(set avx2 avx512 neon)
    if(TARGET hearth_kernels_${set})
        add_executable(peak_bench_${set} peak_bench.c)
        target_compile_definitions(peak_bench_${set} PRIVATE INSTRUCTION_SET=${set})
        target_compile_options(peak_bench_${set} PRIVATE $<TARGET_PROPERTY:hearth_kernels_${set},COMPILE_OPTIONS>)
        target_link_libraries(peak_bench_${set} PRIVATE hearth_backend)
    endif()
endforeach()
