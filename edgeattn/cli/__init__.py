"""The commands: options in, tables out. They call `edgeattn.api`, and nothing imports them."""
