set(hearth_excluded "^simd/(kernels|amx)/")
hearth_library(backend_cpu hearth_backend_disk)

# The kernels are written once, and compiled for each instruction set of the target.
file(GLOB kernel_sources CONFIGURE_DEPENDS simd/kernels/*.c)
function(hearth_cpu_kernels set)
    add_library(hearth_kernels_${set} OBJECT ${kernel_sources})
    target_compile_definitions(hearth_kernels_${set} PRIVATE INSTRUCTION_SET=${set})
    target_compile_options(hearth_kernels_${set} PRIVATE ${ARGN})
    # Unrolled loops take minutes to instrument. So sanitizers see the scalar build of the source, with its loops rolled.
    if(HEARTH_FUZZ) # no fuzzer runs a model
        target_compile_definitions(hearth_kernels_${set} PRIVATE UNROLLED=)
        target_compile_options(hearth_kernels_${set} PRIVATE -fno-sanitize=all -O0 -g0)
    elseif(HEARTH_SANITIZE AND set STREQUAL scalar)
        target_compile_definitions(hearth_kernels_${set} PRIVATE UNROLLED=)
    elseif(HEARTH_SANITIZE)
        target_compile_options(hearth_kernels_${set} PRIVATE -fno-sanitize=all -g1)
    endif()
    target_sources(hearth_backend_cpu PRIVATE $<TARGET_OBJECTS:hearth_kernels_${set}>)
endfunction()

hearth_cpu_kernels(scalar)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    hearth_cpu_kernels(avx2 -mavx2 -mfma -mf16c)
    set(avx512_flags -mavx512f -mavx512bw -mavx512vnni -mfma -mf16c)
    hearth_cpu_kernels(avx512 ${avx512_flags})
    target_sources(hearth_backend_cpu PRIVATE simd/amx/amx.c)
    set_source_files_properties(simd/amx/amx.c PROPERTIES COMPILE_DEFINITIONS INSTRUCTION_SET=avx512
                                COMPILE_OPTIONS "${avx512_flags};-mamx-tile;-mamx-int8")
    if(HEARTH_FUZZ OR HEARTH_SANITIZE)
        set_property(SOURCE simd/amx/amx.c APPEND PROPERTY COMPILE_OPTIONS -fno-sanitize=all -g1)
    endif()
elseif(APPLE)
    hearth_cpu_kernels(neon) # every Apple chip has the dot product, and an -march would take its other features away
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    hearth_cpu_kernels(neon -march=armv8.2-a+dotprod)
endif()
