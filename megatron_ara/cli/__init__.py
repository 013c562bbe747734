"""Arguments in, tables out. Commands import their step when called, so that --help starts at once."""
