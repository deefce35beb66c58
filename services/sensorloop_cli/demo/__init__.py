"""`sensorloop demo`: one drive through every service, checked from end to end."""
