"""Types shared by all layers: events, faults, messages, boxes, images, errors and protocols."""
