"""What faults cost the survivors: three islands at 20 Mbit/s, with paced steps."""
