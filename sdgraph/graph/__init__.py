"""What users declare: configs, ops, variables and the graph that holds them."""
