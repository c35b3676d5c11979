set(HEARTH_CUDA_ARCHITECTURES auto CACHE STRING "GPU code to build: auto, all, or a list such as 90a-real;80-virtual")

# Each card takes the compiler half a minute or more. So only a release has machine code for all of them. Other builds
# have it for this machine's cards, and for the two that have kernels of their own, of which sm_80 also serves sm_86 and
# sm_89. Any other card compiles the PTX at its first start.
set(architectures ${HEARTH_CUDA_ARCHITECTURES})
if(architectures MATCHES "^(auto|all)$")
    set(cards 80 90)
    if(architectures STREQUAL all)
        set(cards 80 86 89 90 120 121)
    elseif(driver_cards AND HEARTH_CUDA STREQUAL AUTO)
        string(REPLACE "." "" cards "${cards};${driver_cards}")
        list(REMOVE_DUPLICATES cards)
    endif()
    execute_process(COMMAND ${hearth_nvcc} --list-gpu-code OUTPUT_VARIABLE known)
    set(architectures 80-virtual)
    foreach(card ${cards})
        if(card EQUAL 90)
            list(APPEND architectures 90a-real)
        elseif(card GREATER_EQUAL 80 AND known MATCHES "sm_${card}(\n|$)")
            list(APPEND architectures ${card}-real)
        endif()
    endforeach()
endif()

find_package(CUDAToolkit REQUIRED)
hearth_library(backend_cuda hearth_backend_gpu hearth_backend_cpu CUDA::cudart_static)
file(GLOB_RECURSE kernels CONFIGURE_DEPENDS *.cu)
target_sources(hearth_backend_cuda PRIVATE ${kernels})

# Exactness: as in C, a multiply and an add are fused only where the source says so.
set(cuda_flags -std=c++17 --fmad=false -Xfatbin=-compress-all -Xcompiler=-Wall,-fno-exceptions,-fno-threadsafe-statics)
# All cards but Hopper run the portable kernels, whose machine code is made from the one PTX that has been tested.
foreach(architecture ${architectures})
    string(REGEX MATCH "^[0-9]+a?" number ${architecture})
    if(architecture MATCHES "virtual$")
        list(APPEND cuda_flags -gencode=arch=compute_${number},code=compute_${number})
    elseif(number STREQUAL 90a)
        list(APPEND cuda_flags -gencode=arch=compute_90a,code=sm_90a)
    else()
        list(APPEND cuda_flags -gencode=arch=compute_80,code=sm_${number})
    endif()
endforeach()
# These kernels choose among all packings where a tree of branches would take longer than the unpacking.
set_source_files_properties(matmul/gemm_hopper.cu matmul/gemv.cu moe/bands.cu moe/grouped_hopper.cu
    PROPERTIES COMPILE_OPTIONS --jump-table-density=50)
if(HEARTH_WERROR)
    list(APPEND cuda_flags -Werror=all-warnings)
endif()
target_compile_options(hearth_backend_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")
set_target_properties(hearth_backend_cuda PROPERTIES CUDA_ARCHITECTURES OFF CUDA_RUNTIME_LIBRARY Static)
