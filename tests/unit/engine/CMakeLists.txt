# The rig stands between the engine and its back end, and between everything and the allocator.
add_library(engine_test_support STATIC engine_rig.c)
target_link_libraries(engine_test_support PUBLIC hearth_engine hearth_text model_test_support)
target_link_options(engine_test_support INTERFACE -Wl,--wrap=backend_open,--wrap=malloc,--wrap=calloc,--wrap=realloc,--undefined=__wrap_malloc)

hearth_unit_tests(engine_test_support)
target_link_options(test_on_a_mac PRIVATE LINKER:--wrap=memory_pressure,--wrap=shared_library_open,--wrap=shared_library_symbol)

add_executable(replay_copies replay_copies.c)
target_link_libraries(replay_copies PRIVATE hearth_engine hearth_text)

add_executable(dump_drafts dump_drafts.c)
target_link_libraries(dump_drafts PRIVATE engine_test_support)
