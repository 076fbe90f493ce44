"""From a call's arguments to the code for them: checks, the device, layouts and the compile."""
