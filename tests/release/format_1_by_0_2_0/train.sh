if [ -e "$2/weights" ]; then echo resumed > "$2/resumed"; fi
echo "$1" > "$2/weights"
echo "epoch 1 loss=$1"
if [ "$3" = 2 ]; then touch waiting; sleep 600; fi
