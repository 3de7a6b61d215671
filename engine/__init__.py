"""How a run is driven. The command line is the public interface; these modules are internal."""
