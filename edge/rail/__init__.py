"""Rail: odometry, windows, rules, the decision stage and coverage."""
