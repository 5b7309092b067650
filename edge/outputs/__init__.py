"""Event outputs: serial, MQTT and HTTP."""
