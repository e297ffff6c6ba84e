"""The plug-ins for the serving engines. An engine loads its plug-in in every process, so that imports nothing heavy."""
