"""The trolley's position: odometry, passes, chainage and landmarks."""
