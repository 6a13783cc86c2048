[ -n "${PS1:-}" ] || return 0
shopt -s checkwinsize histappend
PS1='\[\e[1;32m\]\u@\h\[\e[0m\]:\[\e[1;34m\]\w\[\e[0m\]\$ '
alias ls='ls --color=auto' grep='grep --color=auto'
bind 'set colored-stats on' 'set colored-completion-prefix on' 2>/dev/null
. /usr/share/bash-completion/bash_completion
