#!/bin/sh
# What `make demo` runs inside the sandbox. The sessions are made up.
set -eu
page=${1:-build/report.html}

show() {
    printf '\n$ %s\n' "$*"
    "$@"
}

# wait_for COUNT: until there are so many analyses, and all of them are ready.
wait_for() {
    tries=0
    until [ "$(kubectl get pa -o name | wc -l)" -ge "$1" ]; do
        [ $((tries += 1)) -le 120 ] || { echo "no analysis appeared" >&2; exit 1; }
        sleep 0.5
    done
    kubectl wait --for=condition=Ready --timeout=120s pa --all >/dev/null
}

show cognition-protocols load examples/sessions
show kubectl apply -f examples/analysis.yaml
wait_for 1
show .venv/bin/python examples/publish.py no-agreement
wait_for 2
show .venv/bin/python examples/send.py examples/sessions/both-protocols.json sent-live
wait_for 3
show kubectl get pa
show cognition-protocols report both-protocols

show cognition-protocols backfill
wait_for 5
show kubectl apply -f examples/monitor.yaml
kubectl wait --for=condition=Ready --timeout=120s pm/agreements >/dev/null
show kubectl get pm
mkdir -p "$(dirname "$page")"
show cognition-protocols report --output "$page"

show kubectl apply -f examples/rules/coding.yaml
show kubectl patch cognitionprotocol/coding --type=merge -p '{"spec":{"reanalyzeWindow":"9999d"}}'
kubectl wait --for=condition=Reanalyzed --timeout=120s cognitionprotocol/coding >/dev/null
show kubectl get cognitionprotocols -o wide
show cognition-protocols load examples/rules/session.json
show cognition-protocols backfill
wait_for 6
show cognition-protocols report made-up-push
echo "Open $page in a browser."
