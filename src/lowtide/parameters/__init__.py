"""Where each weight lives and where its gradient goes, and all that follows from that."""
