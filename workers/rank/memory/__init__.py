"""How a rank divides its free memory between KV pages and slots of recurrent state."""
