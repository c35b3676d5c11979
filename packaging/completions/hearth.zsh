#compdef hearth
# Completion for zsh. The verbs and flags come from the program.
local -a lines
if (( CURRENT == 2 )); then
    lines=(${(f)"$($words[1] --help=words 2>/dev/null)"})
elif [[ $PREFIX == -* ]]; then
    lines=(${(f)"$($words[1] $words[2] --help=words 2>/dev/null)"})
else
    _files
    return
fi
lines=("${(@)lines/$'\t'/:}")
_describe hearth lines
