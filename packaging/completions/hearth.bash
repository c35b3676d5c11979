# shellcheck shell=bash
# Completion for bash. The verbs and flags come from the program; where none fits, bash completes file names.
_hearth() {
    local current=${COMP_WORDS[COMP_CWORD]} verb=() word
    COMPREPLY=()
    if ((COMP_CWORD > 1)); then
        [[ $current == -* ]] || return 0
        verb=("${COMP_WORDS[1]}")
    fi
    while IFS=$'\t' read -r word _; do
        [[ $word == "$current"* ]] && COMPREPLY+=("$word")
    done < <("${COMP_WORDS[0]}" ${verb[@]+"${verb[@]}"} --help=words 2>/dev/null)
    return 0
}
complete -o default -F _hearth hearth
