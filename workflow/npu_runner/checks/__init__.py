"""These checks run a bundle on the machine that they are on: a device, or the x86 emulator."""
