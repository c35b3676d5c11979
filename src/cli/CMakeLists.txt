# All but main() is a library, so that unit tests can link it.
file(GLOB sources CONFIGURE_DEPENDS *.c doctor/*.c)
list(FILTER sources EXCLUDE REGEX "/main\\.c$")
add_library(hearth_cli STATIC ${sources})
target_compile_definitions(hearth_cli PUBLIC HEARTH_VERSION="${PROJECT_VERSION}")
foreach(folder server chat engine model backend text formats base)
    if(TARGET hearth_${folder})
        target_link_libraries(hearth_cli PUBLIC hearth_${folder})
    endif()
endforeach()

add_executable(hearth main.c)
target_link_libraries(hearth PRIVATE hearth_cli)
