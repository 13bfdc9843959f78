"""The measure as compiled loops over cache-sized tiles. bnaudit.measure.plain is the readable definition."""
