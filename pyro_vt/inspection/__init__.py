"""Looking inside a variational agent: ArviZ, diagnostics, a second opinion and the report."""
