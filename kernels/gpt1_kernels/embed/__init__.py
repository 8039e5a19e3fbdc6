"""Token + position embedding + dropout."""
