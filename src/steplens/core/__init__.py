"""What every package may use: errors, notes, units, array arithmetic and safe decoding."""
