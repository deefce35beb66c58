"""AirSim, Colosseum and Cosys-AirSim, over their RPC."""
