"""Looking inside a variational agent: ArviZ, diagnostics and a second opinion."""
