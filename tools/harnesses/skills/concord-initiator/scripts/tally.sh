echo "votes counted: $#"
