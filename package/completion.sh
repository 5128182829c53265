# Bash's completion for tutti. The words come from the command's own help.
# shellcheck shell=bash

_tutti() {
    local tutti=${1/#\~/$HOME} word=$2 previous=$3 command=${COMP_WORDS[1]} help words=
    if ((COMP_CWORD == 1)) || [[ $command == help ]]; then
        words="$("$tutti" help 2>/dev/null | sed -nE 's/^  ([a-z]+) .*/\1/p') --version"
    elif help=$("$tutti" help "$command" 2>/dev/null); then
        if [[ $word == -* ]]; then
            words=$(grep -oE -- '--[a-z][a-z_-]*' <<<"$help" | sort -u)
        elif [[ $help =~ \ "$previous"\ ([a-z]+(\|[a-z]+)+) ]]; then
            words=${BASH_REMATCH[1]//|/ }
        elif [[ $previous == perf ]]; then
            words=$(sed -n '/^Operations:/,/^[A-Z]/s/^  //p' <<<"$help")
        fi
    fi
    mapfile -t COMPREPLY < <(compgen -W "$words" -- "$word")
}

complete -o default -F _tutti tutti
