"""The daemon: pipeline loop, spool, health monitoring and supervision."""
