echo "$1" > "$2/weights"
if [ "$3" = 2 ]; then exit 1; fi
if [ "$3" = 3 ]; then touch waiting; sleep 600; fi
for epoch in 1 2 3; do echo "loss=$1"; done
