"""The instruction table. Each entry holds an instruction's PTX and its meaning for the simulator."""
