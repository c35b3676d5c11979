# Completion for fish. The verbs and flags come from the program.
complete -c hearth -n 'test (count (commandline -opc)) -eq 1' -f -a '(hearth --help=words)'
complete -c hearth -n 'test (count (commandline -opc)) -gt 1; and string match -q -- "-*" (commandline -ct)' \
    -f -a '(hearth (commandline -opc)[2] --help=words 2>/dev/null)'
