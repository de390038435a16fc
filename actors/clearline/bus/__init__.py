"""The MQTT connection: triggers and commands in, confirmed results out."""
