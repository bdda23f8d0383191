"""The actors, and the mailboxes and pacer that connect them."""
