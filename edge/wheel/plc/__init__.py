"""The job handshake with the cell's PLC."""
