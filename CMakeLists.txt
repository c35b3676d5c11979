cmake_minimum_required(VERSION 3.22)
project(hearth VERSION 0.1.0 LANGUAGES C)

option(HEARTH_WERROR "Treat compiler warnings as errors" OFF)
option(HEARTH_TESTS "Build the unit tests" ON)
option(HEARTH_ASSERTS "Check the invariants as the program runs, as builds with a sanitizer always do" OFF)
option(HEARTH_FUZZ "Build the fuzzers (needs clang)" OFF)
set(HEARTH_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined or thread")

if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

include(cmake/compiler.cmake)
include(cmake/dependencies.cmake)
include(cmake/targets.cmake)

# Each folder may use only those before it.
foreach(folder base image formats hub text backend model cache engine chat pool server cli)
    add_subdirectory(src/${folder})
endforeach()

add_subdirectory(packaging)

if(HEARTH_TESTS)
    enable_testing()
    add_subdirectory(tests)
endif()
