hearth_unit_tests(hearth_cli)
hearth_fuzzers(hearth_cli)
